name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    container:
      image: python:3.11-bookworm  # Debian's chromium installs with apt; Ubuntu's is a snap
      options: --init --shm-size=1g  # reap the ranks that tests kill; room for DataLoader workers
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0  # .ci/check-install clones this checkout
          persist-credentials: false
      - name: Let git read a checkout that the container's user does not own
        run: git config --global --add safe.directory '*'
      - run: .ci/run

  matrix:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest]
        entry: ["2.7", "2.9", "2.11", newest, xla]
        include:
          - {os: macos-latest, entry: "2.7"}
          - {os: macos-latest, entry: newest}
          - {os: windows-latest, entry: "2.7"}
          - {os: windows-latest, entry: newest}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    env:
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"  # runs the script; torch_xla also needs its shared library
      - run: pip install uv
      - run: python .ci/matrix ${{ matrix.entry }}
