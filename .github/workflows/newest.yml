name: newest transformers

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  course:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0  # the tests of updating read the last release
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - name: Install the pinned set, then the newest transformers over it
        run: |
          python course.py doctor
          .venv/bin/pip install --upgrade transformers
      - name: Run the lessons and tests
        run: python course.py test
