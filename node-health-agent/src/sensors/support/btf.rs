//! Finds struct members in the running kernel's BTF, so that one object serves every kernel.
//!
//! Rust emits no CO-RE relocations, and aya does not expose offsets. The crates that do either
//! build the whole type graph, which takes tens of MiB, or have a licence unfit for a static
//! binary. This keeps one index entry for each type.

use std::{
    fs,
    sync::{Arc, Mutex, Weak},
};

use anyhow::{Context, ensure};

use super::lock;

pub const PATH: &str = "/sys/kernel/btf/vmlinux";

const MAGIC: u16 = 0xeb9f;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const POINTER: u32 = 2;
const FUNCTION: u32 = 12;
/// Typedef, volatile, const, restrict and type tag: each only wraps another type.
const WRAPPERS: [u32; 5] = [8, 9, 10, 11, 18];
/// Deeper than any nesting of anonymous members in the kernel.
const MAX_DEPTH: u32 = 16;
/// The place of a type whose record is not kept. The header is there, which reads as a type of no kind.
const LEFT_OUT: usize = 0;

pub struct Btf {
    bytes: Vec<u8>,
    /// Where the string section starts.
    strings: usize,
    /// Where the record of type `n + 1` starts.
    types: Vec<u32>,
    /// The same for the structs, which are few.
    structs: Vec<usize>,
}

type Slot = Mutex<Option<Arc<Btf>>>;

static SHARED: Mutex<Weak<Slot>> = Mutex::new(Weak::new());

/// While this lives, the kernel's BTF is read only once. It takes some MiB, so drop this after the start.
pub struct Sharing(Arc<Slot>);

impl Sharing {
    pub fn begin() -> Self {
        let mut shared = lock(&SHARED);
        let slot = shared.upgrade().unwrap_or_default();
        *shared = Arc::downgrade(&slot);
        Self(slot)
    }
}

impl Btf {
    pub fn of_kernel() -> anyhow::Result<Arc<Self>> {
        let sharing = Sharing::begin();
        let mut slot = lock(&sharing.0);
        if let Some(btf) = &*slot {
            return Ok(Arc::clone(btf));
        }
        let fix = "use a kernel built with CONFIG_DEBUG_INFO_BTF, and mount /sys";
        let bytes = fs::read(PATH).with_context(|| format!("cannot read {PATH}; {fix}"))?;
        let btf = Self::parse(bytes)
            .with_context(|| format!("{PATH} is not BTF that this version can read"))?;
        Ok(Arc::clone(slot.insert(Arc::new(btf))))
    }

    fn parse(bytes: Vec<u8>) -> Option<Self> {
        let mut btf = Self {
            bytes,
            strings: 0,
            types: Vec::new(),
            structs: Vec::new(),
        };
        btf.bytes.starts_with(&MAGIC.to_ne_bytes()).then_some(())?;
        // The fields of `btf_header`: hdr_len, type_off, type_len and str_off.
        let header = btf.size(4)?;
        let mut at = header + btf.size(8)?;
        let end = at + btf.size(12)?;
        let strings = header + btf.size(16)?;
        (end..=btf.bytes.len()).contains(&strings).then_some(())?;
        // Records move down to here, without what is never read, such as the parameters of functions.
        let mut to = at;
        while at < end {
            let (kind, count) = btf.info(at)?;
            if kind == STRUCT {
                btf.structs.push(to);
            }
            // A type is a 12-byte `btf_type`, and then data whose size depends on its `BTF_KIND_*`.
            let data = match kind {
                2 | 7..=12 | 16 | 18 => 0,
                1 | 14 | 17 => 4,
                3 => 12,
                6 | 13 => 8 * count,
                STRUCT | UNION | 15 | 19 => 12 * count,
                _ => return None,
            };
            let kept = match kind {
                STRUCT | UNION => 12 + data,
                // Only its name and its kind.
                FUNCTION => 8,
                _ if WRAPPERS.contains(&kind) => 12,
                _ => 0,
            };
            let place = if kept == 0 { LEFT_OUT } else { to };
            btf.types.push(place.try_into().ok()?);
            (at + kept <= end).then_some(())?;
            btf.bytes.copy_within(at..at + kept, to);
            (at, to) = (at + 12 + data, to + kept);
        }
        btf.bytes.drain(to..strings);
        btf.bytes.shrink_to_fit();
        btf.strings = to;
        Some(btf)
    }

    /// The byte offset of a member, given as `mm_struct.env_start` or `net_device.dev.parent`.
    pub fn offset(&self, path: &str) -> anyhow::Result<u32> {
        let mut names = path.split('.');
        let outer = names.next().unwrap_or_default();
        let is_outer = |at: &usize| self.is_named(*at, outer);
        let walk = |start| {
            names.clone().try_fold((0, start), |(bits, at), name| {
                let (offset, member) = self.member(at, name, MAX_DEPTH)?;
                Some((u32::checked_add(bits, offset)?, member))
            })
        };
        let found = self.structs.iter().copied().filter(is_outer).find_map(walk);
        let (bits, _) = found.with_context(|| format!("this kernel has no {path}"))?;
        ensure!(bits % 8 == 0, "{path} is a bit field in this kernel");
        Ok(bits / 8)
    }

    /// The id of a function's type.
    pub fn function(&self, name: &str) -> anyhow::Result<usize> {
        let is_it = |at: &u32| {
            let at = *at as usize;
            self.info(at).is_some_and(|(kind, _)| kind == FUNCTION) && self.is_named(at, name)
        };
        let index = self.types.iter().position(is_it);
        Ok(1 + index.with_context(|| format!("this kernel has no function {name}"))?)
    }

    /// A member's offset in bits, and its type.
    fn member(&self, at: usize, name: &str, depth: u32) -> Option<(u32, usize)> {
        let (kind, count) = self.info(at)?;
        let depth = depth.checked_sub(1)?;
        if WRAPPERS.contains(&kind) {
            return self.member(self.type_at(at + 8)?, name, depth);
        }
        let members = (0..count).filter(|_| kind == STRUCT || kind == UNION);
        let mut members = members.map(|index| at + 12 + 12 * index);
        members.find_map(|member| {
            // The top byte may hold a bit field's size.
            let offset = self.word(member + 8)? & 0x00ff_ffff;
            let member_type = self.type_at(member + 4)?;
            if self.is_named(member, name) {
                return Some((offset, member_type));
            }
            let anonymous = self.is_named(member, "").then_some(member_type)?;
            let (inner_offset, inner_type) = self.member(anonymous, name, depth)?;
            Some((offset + inner_offset, inner_type))
        })
    }

    fn type_at(&self, at: usize) -> Option<usize> {
        self.types
            .get(self.size(at)?.checked_sub(1)?)
            .map(|at| *at as usize)
    }

    /// A type's kind, and how many members it has.
    fn info(&self, at: usize) -> Option<(u32, usize)> {
        let info = self.word(at + 4)?;
        Some(((info >> 24) & 0x7f, (info & 0x00ff_ffff) as usize))
    }

    fn is_named(&self, at: usize, name: &str) -> bool {
        let text = |offset| self.bytes.get(self.strings + offset..);
        let after_name = |offset| text(offset)?.strip_prefix(name.as_bytes())?.first();
        self.size(at).and_then(after_name) == Some(&0)
    }

    fn size(&self, at: usize) -> Option<usize> {
        self.word(at).map(|word| word as usize)
    }

    fn word(&self, at: usize) -> Option<u32> {
        Some(u32::from_ne_bytes(*self.bytes.get(at..)?.first_chunk()?))
    }
}

/// BTF that has only this function at its id, after as many fillers.
///
/// aya takes the function of an fentry program only as a name to look up. Its own parse of the
/// kernel's BTF would be most of the agent's peak memory.
pub fn with_only_function(name: &str, id: usize) -> anyhow::Result<aya::Btf> {
    const HEADER: u32 = 24;
    const VERSION: u8 = 1;
    let (types, strings) = (u32::try_from(12 * id)?, format!("\0{name}\0"));
    let filler = [0, POINTER << 24, 0];
    let words = [HEADER, 0, types, types, strings.len().try_into()?].into_iter();
    let words = words
        .chain(std::iter::repeat_n(filler, id - 1).flatten())
        .chain([1, FUNCTION << 24, 0]);
    let mut bytes = [MAGIC.to_ne_bytes(), [VERSION, 0]].concat();
    words.for_each(|word| bytes.extend(word.to_ne_bytes()));
    bytes.extend(strings.as_bytes());
    Ok(aya::Btf::parse(&bytes, aya::Endianness::default())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_are_found_in_the_running_kernel() {
        let btf = Btf::of_kernel().unwrap();
        assert_eq!(btf.offset("list_head.prev").unwrap(), 8);
        assert_eq!(btf.offset("iphdr.daddr").unwrap(), 16);
        assert_eq!(btf.offset("sockaddr_in.sin_addr.s_addr").unwrap(), 4);
        let start = btf.offset("mm_struct.env_start").unwrap();
        assert_eq!(btf.offset("mm_struct.env_end").unwrap(), start + 8);
        let error = btf.offset("mm_struct.env").unwrap_err();
        assert_eq!(error.to_string(), "this kernel has no mm_struct.env");
    }

    #[test]
    fn a_function_has_the_id_that_aya_finds_and_shared_btf_is_read_once() {
        let _sharing = Sharing::begin();
        assert!(Arc::ptr_eq(
            &Btf::of_kernel().unwrap(),
            &Btf::of_kernel().unwrap()
        ));
        let id = Btf::of_kernel().unwrap().function("vfs_read").unwrap();
        for btf in [
            aya::Btf::from_sys_fs().unwrap(),
            with_only_function("vfs_read", id).unwrap(),
        ] {
            let kind = FUNCTION.try_into().unwrap();
            assert_eq!(
                btf.id_by_type_name_kind("vfs_read", kind).unwrap() as usize,
                id
            );
        }
    }

    #[test]
    fn damaged_btf_does_not_panic() {
        let mut random = fastrand::Rng::with_seed(1);
        let real = fs::read(PATH).unwrap();
        for _ in 0..200 {
            let mut bytes = real[..4096].to_vec();
            bytes[12..16].copy_from_slice(&random.u32(..5000).to_ne_bytes());
            bytes[random.usize(..4096)] = random.u8(..);
            assert!(Btf::parse(bytes).is_none_or(|btf| btf.offset("no_such.member").is_err()));
        }
    }
}
