name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  pinned:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # As root, so that the tests across hosts can make network namespaces.
      - run: sudo env "PATH=$PATH" .ci/run
      - run: sudo env "PATH=$PATH" make install-check
      - run: sudo apt-get update && sudo apt-get install -y libjemalloc2 libtcmalloc-minimal4
      - run: sudo env "PATH=$PATH" make allocators

  sanitize:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make sanitize

  versions:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", torch: 2.11.0 }
          - { python: "3.13", torch: 2.16.0 }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make test PYTHON=python${{ matrix.python }} TORCH=${{ matrix.torch }}
