name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Install the system libraries of Procgen's Qt
        run: sudo apt-get update -q && sudo apt-get install -qy libgl1 libglib2.0-0
      - run: make test

  compat:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        part: [mjlab, oldest, ray]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Install the system libraries of Procgen's Qt
        run: sudo apt-get update -q && sudo apt-get install -qy libgl1 libglib2.0-0
      - run: make compat ARGS=${{ matrix.part }}
