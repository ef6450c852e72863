# This workflow has been linted, and has not been run on GitHub. Nothing of the course has run on Windows or macOS.
name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  course:
    name: ${{ matrix.name }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: Linux, os: ubuntu-latest }
          - { name: Windows (untested), os: windows-latest }
          - { name: macOS (untested), os: macos-latest }
    runs-on: ${{ matrix.os }}
    continue-on-error: ${{ matrix.os != 'ubuntu-latest' }}  # remove once each has passed
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0  # the tests of updating read the last release
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
          cache: pip
          cache-dependency-path: pins.txt
      - name: Cache the models
        uses: actions/cache@v6
        with:
          path: ~/.cache/huggingface/hub
          key: models-${{ runner.os }}-${{ hashFiles('engines/models.py', 'nbtests/*.py') }}
          restore-keys: models-${{ runner.os }}-
      - name: Lint, check types and imports, and run every lesson and test, the site's in a browser
        if: runner.os == 'Linux'
        run: bash .ci/run
      - name: Run every lesson and test, as a learner does
        if: runner.os != 'Linux'
        run: python course.py test
        env:
          TPS_DEVICE: cpu  # a hosted Mac would otherwise choose its virtual GPU
