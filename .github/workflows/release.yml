# A tag such as v0.2.0 becomes a draft release. See docs/contributing/releases.md.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check that the tag is the crate's version
        run: |
          id=$(cargo pkgid --package nodeboot)
          test "$GITHUB_REF_NAME" = "v${id##*[#@]}"
      - run: |
          sudo apt-get -qq update
          sudo apt-get -qq install --yes --no-install-recommends gcc-aarch64-linux-gnu libc6-dev-arm64-cross jq rpm
          rustup target add aarch64-unknown-linux-gnu
      - run: packaging/release --all
      - run: packaging/check-rebuild
      - uses: actions/upload-artifact@v4
        with:
          name: release
          path: |
            dist/SHA256SUMS
            dist/install.sh
            dist/nodeboot*

  # It is a job of its own, so that no crate's build script runs beside a token that can write.
  draft:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: release
      - run: |
          sha256sum --check SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --verify-tag --notes "" ./*
        env:
          GH_TOKEN: ${{ github.token }}
