# A tag such as v0.1.0 makes a draft release with binaries and wheels. Images are built too, and pushed if the
# variables REGISTRY and REGISTRY_USER and the secret REGISTRY_TOKEN are set.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      # In a container with glibc 2.28, so that both run on older systems.
      - uses: PyO3/maturin-action@v1
        with:
          manylinux: "2_28"
          rust-toolchain: "1.95.0"
          before-script-linux: cargo build --release --locked --bin portfire
          args: --release --strip --compression-level 9 --out dist -- -C link-arg=-Wl,--icf=all,--sort-section=name
      - run: |
          strip -o portfire target/release/portfire
          tar -czf "portfire-$GITHUB_REF_NAME-linux-x86_64.tar.gz" portfire
          cp dist/*.whl .
          pip install ./*.whl
          ./portfire selftest --device cpu
          python -P -m portfire doctor
      - uses: actions/upload-artifact@v4
        with:
          name: linux
          path: |
            *.tar.gz
            *.whl

  windows:
    runs-on: windows-2025
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: |
          rustup default 1.95.0
          cargo build --release --locked --bin portfire
          7z a "portfire-$GITHUB_REF_NAME-windows-x86_64.zip" ./target/release/portfire.exe
          pip wheel --no-deps .
          pip install ./*.whl
          target/release/portfire selftest --device cpu
          python -P -m portfire doctor
      - uses: actions/upload-artifact@v4
        with:
          name: windows
          path: |
            *.zip
            *.whl

  images:
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        target: [rocm, cuda, vulkan]
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v5
      - run: |
          docker build --target "$TARGET" --tag portfire .
          docker run --rm portfire selftest --device cpu
      - if: vars.REGISTRY != ''
        env:
          REGISTRY: ${{ vars.REGISTRY }}
          REGISTRY_USER: ${{ vars.REGISTRY_USER }}
          REGISTRY_TOKEN: ${{ secrets.REGISTRY_TOKEN }}
        run: |
          image="$REGISTRY/portfire:${GITHUB_REF_NAME#v}-$TARGET"
          docker login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_TOKEN"
          docker tag portfire "$image"
          docker push "$image"

  release:
    needs: [linux, windows, images]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: files
          merge-multiple: true
      - env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" files/* --repo "$GITHUB_REPOSITORY" --draft --generate-notes
