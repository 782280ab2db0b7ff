//! Writes container images as an OCI layout in a tar file.

use std::{collections::HashSet, fs::File, io::BufWriter, path::Path};

use anyhow::{Context, Result};
use aws_lc_rs::digest::{SHA256, digest};
use drover_embedded::fetch::architecture;
use serde_json::{Value, json};
use tar::{Builder, EntryType, Header};

pub struct Layer(Builder<Vec<u8>>);

impl Layer {
    pub fn new() -> Self {
        let mut builder = Builder::new(Vec::new());
        builder.follow_symlinks(false);
        builder.mode(tar::HeaderMode::Deterministic);
        Self(builder)
    }

    pub fn copy(&mut self, from: &Path, to: impl AsRef<Path>) -> Result<()> {
        let copied = if from.is_dir() && !from.is_symlink() {
            self.0.append_dir_all(to, from)
        } else {
            self.0.append_path_with_name(from, to)
        };
        copied.with_context(|| format!("cannot read {}", from.display()))
    }

    pub fn link(&mut self, path: &str, target: &str) -> Result<()> {
        Ok(self.0.append_link(&mut header(EntryType::Symlink, 0), path, target)?)
    }

    pub fn program(&mut self, path: &str, text: &str) -> Result<()> {
        Ok(self.0.append_data(&mut header(EntryType::Regular, text.len()), path, text.as_bytes())?)
    }
}

fn header(kind: EntryType, size: usize) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size as u64);
    header.set_mode(0o755);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}

pub struct Archive {
    tar: Builder<BufWriter<File>>,
    blobs: HashSet<String>,
    manifests: Vec<Value>,
}

impl Archive {
    pub fn create(path: &Path) -> Result<Self> {
        Ok(Self {
            tar: Builder::new(BufWriter::new(File::create(path)?)),
            blobs: HashSet::new(),
            manifests: Vec::new(),
        })
    }

    /// Returns the layer's descriptor.
    pub fn layer(&mut self, layer: Layer) -> Result<Value> {
        self.blob("layer.v1.tar", &layer.0.into_inner()?)
    }

    pub fn image(&mut self, name: &str, layers: &[&Value], command: &[&str]) -> Result<()> {
        // Layers are not compressed, so their digests are their diff ids too.
        let diff_ids: Vec<_> = layers.iter().map(|layer| &layer["digest"]).collect();
        let config = json!({
            "architecture": architecture()?,
            "os": "linux",
            "config": {"Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin:/bin"], "Cmd": command},
            "rootfs": {"type": "layers", "diff_ids": diff_ids},
        });
        let config = self.blob("config.v1+json", config.to_string().as_bytes())?;
        let manifest = json!({"schemaVersion": 2, "mediaType": media_type("manifest.v1+json"), "config": config, "layers": layers});
        let mut descriptor = self.blob("manifest.v1+json", manifest.to_string().as_bytes())?;
        descriptor["annotations"] = json!({"io.containerd.image.name": name});
        self.manifests.push(descriptor);
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        self.file("oci-layout", br#"{"imageLayoutVersion":"1.0.0"}"#)?;
        self.file("index.json", json!({"schemaVersion": 2, "manifests": self.manifests}).to_string().as_bytes())?;
        self.tar.into_inner()?.into_inner()?;
        Ok(())
    }

    fn blob(&mut self, kind: &str, bytes: &[u8]) -> Result<Value> {
        let sum = hex::encode(digest(&SHA256, bytes));
        if self.blobs.insert(sum.clone()) {
            self.file(&format!("blobs/sha256/{sum}"), bytes)?;
        }
        Ok(json!({"mediaType": media_type(kind), "digest": format!("sha256:{sum}"), "size": bytes.len()}))
    }

    fn file(&mut self, path: &str, bytes: &[u8]) -> Result<()> {
        Ok(self.tar.append_data(&mut header(EntryType::Regular, bytes.len()), path, bytes)?)
    }
}

fn media_type(kind: &str) -> String {
    format!("application/vnd.oci.image.{kind}")
}
