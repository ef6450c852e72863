# From the checkout:
#   conda env create -f environment.yml && conda activate tokens-per-second && tps lab
#
# Each vendor engine needs another PyTorch than the course's, so none goes into this environment:
#   lmdeploy            `tps setup turbomind` gives it an environment that `tps` then uses by itself.
#   tensorrt_llm        Version 1.2.1, in a Python 3.12 environment of its own, from NVIDIA's package index.
#   turbo_transformers  On no registry: build it by upstream's instructions, beside torch 2.0 and transformers 4.30.
name: tokens-per-second
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - --constraint pins.txt
      - --editable .[dev]
