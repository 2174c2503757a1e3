//! Writes an image of one layer, for one or more architectures, as an OCI archive. The tests share this file.
//!
//! The same files give the same bytes: the archive holds no time, owner or order of ours.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

const MEDIA: &str = "application/vnd.oci.image";

/// Where the agent's image has its binary. `deploy/Dockerfile` agrees.
const AGENT: &str = "/usr/bin/node-health";

pub struct Image {
    /// With its tag.
    pub name: String,
    /// Its first word must be one of the files.
    pub entrypoint: Vec<String>,
    /// Arguments, when none are given.
    pub command: Vec<String>,
    /// From a path in the image to the program or library that goes there.
    pub files: BTreeMap<PathBuf, PathBuf>,
}

impl Image {
    /// Under the chart's default name.
    pub fn agent(binary: &Path) -> Self {
        Self {
            name: format!("localhost/node-health:{}", env!("CARGO_PKG_VERSION")),
            entrypoint: vec![AGENT.into()],
            command: vec!["run".into()],
            files: [(AGENT.into(), binary.into())].into(),
        }
    }

    /// Returns the descriptor of its manifest, and its entry for `docker load`.
    fn add_to(&self, blobs: &mut Blobs, gzip: bool) -> Result<(Value, Value)> {
        let architecture = self.architecture()?;
        let mut layer = self.layer()?;
        let config = json!({
            "architecture": architecture,
            "os": "linux",
            "config": {"Entrypoint": self.entrypoint, "Cmd": self.command, "Env": ["PATH=/usr/bin"]},
            "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", hash(&layer))]},
        });
        if gzip {
            let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
            encoder.write_all(&layer)?;
            layer = encoder.finish()?;
        }

        let suffix = if gzip { "+gzip" } else { "" };
        let (layer, layer_path) = blobs.add(&format!("layer.v1.tar{suffix}"), layer);
        let (config, config_path) = blobs.add("config.v1+json", bytes(&config));
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": format!("{MEDIA}.manifest.v1+json"),
            "config": config,
            "layers": [layer],
        });
        let (mut manifest, _) = blobs.add("manifest.v1+json", bytes(&manifest));
        manifest["platform"] = json!({"architecture": architecture, "os": "linux"});
        let docker =
            json!({"Config": config_path, "RepoTags": [self.name], "Layers": [layer_path]});
        Ok((manifest, docker))
    }

    fn layer(&self) -> Result<Vec<u8>> {
        let mut files = BTreeMap::new();
        for (inside, outside) in &self.files {
            files.insert(inside.strip_prefix("/")?, read(outside)?);
        }
        Ok(archive(Vec::new(), &files, 0o755)?)
    }

    /// That of the entry point, from its ELF header.
    fn architecture(&self) -> Result<&'static str> {
        let program = self.entrypoint.first().map(Path::new);
        let program = program.and_then(|program| self.files.get(program));
        let program = program.context("the entry point is not among the files")?;
        let elf = read(program)?;
        let architecture = match (elf.get(..4), number(&elf, 0x12, 2)) {
            (Some(b"\x7fELF"), Some(62)) => "amd64",
            (Some(b"\x7fELF"), Some(183)) => "arm64",
            _ => bail!("{} is no x86_64 or aarch64 program", program.display()),
        };
        // The node would say only "no such file or directory".
        ensure!(
            self.files.len() > 1 || needs_loader(&elf) == Some(false),
            "{} is not a static program, and the image has no libraries",
            program.display()
        );
        Ok(architecture)
    }
}

/// The files of an archive, by their path.
#[derive(Default)]
struct Blobs(BTreeMap<String, Vec<u8>>);

impl Blobs {
    /// Returns its descriptor and its path.
    fn add(&mut self, kind: &str, bytes: Vec<u8>) -> (Value, String) {
        let (hash, size) = (hash(&bytes), bytes.len());
        let path = format!("blobs/sha256/{hash}");
        self.0.insert(path.clone(), bytes);
        let (kind, digest) = (format!("{MEDIA}.{kind}"), format!("sha256:{hash}"));
        (
            json!({"mediaType": kind, "digest": digest, "size": size}),
            path,
        )
    }
}

/// Writes one image for each architecture, under the name of the first. It replaces `path` only once
/// the archive is whole.
pub fn write(images: &[Image], path: &Path, gzip: bool) -> Result<()> {
    let mut blobs = Blobs::default();
    let added = images.iter().map(|image| image.add_to(&mut blobs, gzip));
    let (manifests, docker): (Vec<_>, Vec<_>) = added.collect::<Result<_>>()?;
    let platforms: BTreeSet<_> = manifests
        .iter()
        .map(|it| it["platform"].to_string())
        .collect();
    ensure!(
        platforms.len() == images.len(),
        "two of the programs are for one architecture"
    );
    let mut top = match &manifests[..] {
        [only] => only.clone(),
        all => {
            let index = json!({"schemaVersion": 2, "mediaType": format!("{MEDIA}.index.v1+json"), "manifests": all});
            blobs.add("index.v1+json", bytes(&index)).0
        }
    };
    let name = &images.first().context("there is no program")?.name;
    top["annotations"] =
        json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name});
    for (name, content) in [
        (
            "index.json",
            json!({"schemaVersion": 2, "manifests": [top]}),
        ),
        // Docker's older image store reads this in place of the index, and holds one architecture for a name.
        ("manifest.json", json!([docker[0]])),
        ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
    ] {
        blobs.0.insert(name.into(), bytes(&content));
    }
    let draft = path.with_added_extension("partial");
    let write = || {
        archive(File::create(&draft)?, &blobs.0, 0o644)?;
        fs::rename(&draft, path)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Whether a 64-bit ELF file has a `PT_INTERP` segment.
fn needs_loader(elf: &[u8]) -> Option<bool> {
    let table = elf.get(number(elf, 0x20, 8)?..)?;
    let mut segments = table.chunks(56).take(number(elf, 0x38, 2)?);
    Some(segments.any(|segment| number(segment, 0, 4) == Some(3)))
}

fn number(bytes: &[u8], at: usize, size: usize) -> Option<usize> {
    let digits = bytes.get(at..at + size)?.iter().rev();
    Some(digits.fold(0, |sum, byte| sum << 8 | usize::from(*byte)))
}

/// A tar archive of the files and the folders above them.
fn archive<W: Write>(
    out: W,
    files: &BTreeMap<impl AsRef<Path>, Vec<u8>>,
    mode: u32,
) -> io::Result<W> {
    let mut tar = Builder::new(out);
    let mut append = |kind, mode, path: &Path, content: &[u8]| {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(content.len() as u64);
        tar.append_data(&mut header, path, content)
    };
    let paths = files.keys().map(AsRef::as_ref);
    let folders: BTreeSet<_> = paths.flat_map(|path| path.ancestors().skip(1)).collect();
    for folder in folders.iter().filter(|folder| folder.file_name().is_some()) {
        append(EntryType::Directory, 0o755, folder, &[])?;
    }
    for (path, content) in files {
        append(EntryType::Regular, mode, path.as_ref(), content)?;
    }
    tar.into_inner()
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

fn bytes(value: &Value) -> Vec<u8> {
    value.to_string().into_bytes()
}

fn hash(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}
