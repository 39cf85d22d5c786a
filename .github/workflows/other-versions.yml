# vLLM releases every two weeks, and `make test` pins one release. This finds out what the next one breaks.
name: other versions

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        target: [test-newest, test-previous]
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for two 9 GB environments
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make ${{ matrix.target }}
