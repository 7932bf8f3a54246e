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

  kernels:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: make kernels

  compat:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { part: mjlab, python: "3.11" }
          - { part: oldest, python: "3.11" }
          - { part: ray, python: "3.11" }
          - { part: torch, python: "3.13" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Install the system libraries of Procgen's Qt
        run: sudo apt-get update -q && sudo apt-get install -qy libgl1 libglib2.0-0
      - run: make compat ARGS=${{ matrix.part }}
