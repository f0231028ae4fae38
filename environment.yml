name: lorasync
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      # The dependencies are listed once, in pyproject.toml. For real vLLM on a GPU, write .[notebooks,gpu]
      - -e .[notebooks]
