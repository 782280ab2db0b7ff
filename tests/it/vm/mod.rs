//! Debian's own kernel, systemd and cloud-init, under QEMU. `make test-vm` runs all of these, and `make test` one.

pub mod cached;
#[cfg(all(feature = "aws", feature = "gce"))]
mod cloud_worker;
mod guest;
mod local_host;
