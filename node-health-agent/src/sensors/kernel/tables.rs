//! How full the tables are that the whole node shares.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use node_health_core::signals::kernel::{Table, TableReading};

/// Once the PIDs have wrapped, the kernel gives out none below this.
const RESERVED_PIDS: u64 = 300;

/// The count varies by a few while requests are being refused.
const FULL_PERCENT: u8 = 99;

pub struct Tables {
    proc: PathBuf,
    /// It is kept open, since it must be read when no file can be opened.
    file_counts: File,
    last: BTreeMap<Table, TableReading>,
}

impl Tables {
    pub fn open(proc: &Path) -> io::Result<Self> {
        Ok(Self {
            proc: proc.into(),
            file_counts: File::open(proc.join("sys/fs/file-nr"))?,
            last: BTreeMap::new(),
        })
    }

    /// A table that cannot be read now, for want of file handles or memory, keeps its last reading.
    pub fn read(&mut self) -> Vec<TableReading> {
        for &table in Table::ALL {
            let usage = match table {
                Table::Conntrack => self.conntrack(),
                Table::Ipv4Neighbours => self.neighbours("arp_cache", "ipv4"),
                Table::Ipv6Neighbours => self.neighbours("ndisc_cache", "ipv6"),
                Table::Pids => self.pids(),
                Table::Files => self.files(),
            };
            match usage {
                Ok(usage) => drop(self.last.insert(table, usage.reading(table))),
                Err(error) if error.kind() == ErrorKind::NotFound => drop(self.last.remove(&table)),
                Err(_) => {}
            }
        }
        self.last.values().copied().collect()
    }

    fn text(&self, path: &str) -> io::Result<String> {
        fs::read_to_string(self.proc.join(path))
    }

    fn sysctl(&self, path: &str) -> io::Result<u64> {
        parse(&self.text(&format!("sys/{path}"))?)
    }

    /// `drop` is not counted, since it rises for other reasons too. A full table shows by itself.
    fn conntrack(&self) -> io::Result<Usage> {
        let used = self.sysctl("net/netfilter/nf_conntrack_count")?;
        let evicted = match self.text("net/stat/nf_conntrack") {
            Err(error) if error.kind() == ErrorKind::NotFound => 0,
            statistics => column(&statistics?, "early_drop").sum(),
        };
        Ok(Usage::new(
            used,
            self.sysctl("net/netfilter/nf_conntrack_max")?,
            evicted,
        ))
    }

    fn neighbours(&self, name: &str, family: &str) -> io::Result<Usage> {
        let statistics = self.text(&format!("net/stat/{name}"))?;
        let limit = self.sysctl(&format!("net/{family}/neigh/default/gc_thresh3"))?;
        let used = column(&statistics, "entries").next().unwrap_or(0);
        // The limit is not on permanent entries, of which an overlay network has one for each node.
        // Well over the limit, most are those, and the count says nothing.
        let used = if used > limit + limit / 10 { 0 } else { used };
        Ok(Usage::new(
            used,
            limit,
            column(&statistics, "table_fulls").sum(),
        ))
    }

    fn pids(&self) -> io::Result<Usage> {
        let load = self.text("loadavg")?;
        let tasks = parse(load.split(['/', ' ']).nth(4).unwrap_or_default())?;
        let threads = Usage::new(tasks, self.sysctl("kernel/threads-max")?, 0);
        let limit = self.sysctl("kernel/pid_max")?.saturating_sub(RESERVED_PIDS);
        let mut pids = Usage::new(tasks, limit, 0);
        if pids.percent >= TableReading::LEAST_PERCENT {
            let reserved = (1..RESERVED_PIDS).filter(|it| self.proc.join(it.to_string()).exists());
            pids = Usage::new(tasks.saturating_sub(reserved.count() as u64), limit, 0);
        }
        Ok(if pids.percent > threads.percent {
            pids
        } else {
            threads
        })
    }

    fn files(&self) -> io::Result<Usage> {
        let mut bytes = [0; 96];
        let size = self.file_counts.read_at(&mut bytes, 0)?;
        let text = String::from_utf8_lossy(&bytes[..size]);
        let field = |index| parse(text.split_whitespace().nth(index).unwrap_or_default());
        Ok(Usage::new(field(0)?, field(2)?, 0))
    }
}

struct Usage {
    percent: u8,
    overflows: u64,
}

impl Usage {
    /// A limit of zero means none.
    fn new(used: u64, limit: u64, overflows: u64) -> Self {
        let percent = used.saturating_mul(100).checked_div(limit).unwrap_or(0);
        Self {
            percent: percent.min(100) as u8,
            overflows,
        }
    }

    fn reading(self, table: Table) -> TableReading {
        // A neighbour table at its limit frees old entries, and counts it when that fails.
        let frees_entries = matches!(table, Table::Ipv4Neighbours | Table::Ipv6Neighbours);
        TableReading {
            table,
            percent: Some(self.percent)
                .filter(|it| *it >= TableReading::LEAST_PERCENT)
                .unwrap_or(0),
            is_full: self.percent >= FULL_PERCENT && !frees_entries,
            overflows: self.overflows,
        }
    }
}

fn parse(text: &str) -> io::Result<u64> {
    text.trim().parse().map_err(io::Error::other)
}

pub fn number(path: &str) -> Option<u64> {
    parse(&fs::read_to_string(path).ok()?).ok()
}

/// A file of `/proc/net/stat` has a line of names, and then one of hexadecimal values for each CPU.
fn column<'a>(statistics: &'a str, name: &str) -> impl Iterator<Item = u64> + use<'a> {
    let mut lines = statistics.lines().map(str::split_whitespace);
    let index = lines
        .next()
        .and_then(|mut names| names.position(|it| it == name));
    lines.filter_map(move |mut values| u64::from_str_radix(values.nth(index?)?, 16).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn usage_is_of_the_limit_that_the_kernel_applies() {
        let proc = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = proc.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        write("sys/fs/file-nr", "4096\t0\t9223372036854775807\n");
        write("loadavg", "0.10 0.20 0.30 2/102 399\n");
        write("sys/kernel/threads-max", "30000\n");
        write("sys/kernel/pid_max", "400\n");
        write("1/status", "");
        write("2/status", "");
        write(
            "net/stat/arp_cache",
            "entries allocs table_fulls\n00000400 1 0a\n00000400 2 01\n",
        );
        write("sys/net/ipv4/neigh/default/gc_thresh3", "1024\n");
        let mut tables = Tables::open(proc.path()).unwrap();
        let mut read = || -> Vec<_> {
            let readings = tables.read().into_iter();
            readings
                .map(|it| (it.table.as_str(), it.percent, it.is_full, it.overflows))
                .collect()
        };
        let others = [("pids", 100, true, 0), ("files", 0, false, 0)];
        assert_eq!(
            read(),
            [&[("ipv4-neighbours", 100, false, 11)], &others[..]].concat()
        );
        write("sys/net/ipv4/neigh/default/gc_thresh3", "512\n");
        write("loadavg", "");
        assert_eq!(
            read(),
            [&[("ipv4-neighbours", 0, false, 11)], &others[..]].concat()
        );
    }
}
