# Python comes from conda-forge; pip adds what pyproject.toml declares.
name: mhui
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.15
  - pip
  - pip:
      - -e .[lab,attacks]
