# What cloud VMs install, and the SHA-256 of each download. The sums are those that Kubespray records.
# `drover manager --node-programs FILE` takes an edited copy in its place. A change applies to new VMs only.

# containerd-static-VERSION-linux-ARCH.tar.gz
containerd:
  version: 2.3.4
  sha256:
    amd64: 1d0eccd52471ab75e8d4645b538f73dc635f905cd2be776366eb1036a0089595
    arm64: ad21f456a69bca9c183a8bde892a7576d5d09ae88b3e376a47bde4a886037ab3

# runc.ARCH
runc:
  version: 1.4.3
  sha256:
    amd64: f6ae8efc0fa40079e1475e97cbe9d1bd3f106a28d6af78a11d9f1bd565515e60
    arm64: 633301e2e32f8a5ad54031aab4901eb00308bec677dd15faa2751e8f9dab5ca4

# cni-plugins-linux-ARCH-vVERSION.tgz
cniPlugins:
  version: 1.9.1
  sha256:
    amd64: b98f74a0f8522f0a83867178729c1aa70f2158f90c45a2ca8fa791db1c76b303
    arm64: 56171987d3947707c3563db2f4001bccaf50fd63468611b9f3cbecb1375ee7ec

# A release that is not listed here is checked against the sum that dl.k8s.io publishes beside each program.
kubernetes:
  v1.35.8:
    kubeadm:
      amd64: 1bbc64a2be5b300880ae9330c6bba592ec2a2b8ecb79c527b0c7cc0f44070e5e
      arm64: 8956730f3ae46ebdb95e95845542f71d844f74affd69c14634a58d1fe3510d86
    kubectl:
      amd64: 874d5e72dbb819f43cff16bcd1e4f8bac5b7f2361fe1e55049b0a6c676fb0cbf
      arm64: cc749967b62f4422260bc9c0aa7a7c55f45175ae38cb8d95767b5d2b7e04c1fd
    kubelet:
      amd64: 6971b9f95e54dbed67a2271abe6e78f8cc2894494649f3cf39e4b25a82dca923
      arm64: 7744f84c49df6dff7d0a0471f9acef31568c02459659de83aa279cf3a04b1714
  v1.36.4:
    kubeadm:
      amd64: 10d054585907f2c8bb823c84f6a66b3bd2a474c3d795475f04e9a44f78650fe6
      arm64: 6a849c07d3e1c708f5c40f1ac8be03a56124204dfc7e1931e4113634019c0dad
    kubectl:
      amd64: 8b8f088da2dab964f853b38464033b1be15ede2839eca751482357c45abdd05a
      arm64: 0ecf44450ee6063bf19dd166a103ee6df4a9034455c2abce626e6eea657d73fb
    kubelet:
      amd64: cf2562db46c48ab84cc3791540778ee7fb1a0a008529adbb434723dd02ed8b4b
      arm64: fd53ea3fcbd077844f50a3c67e9b52f62972a563674956bab0c0f4fb7ea37d50
