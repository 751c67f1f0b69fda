# micromamba create -f environment.yml, from the root of a clone.
# Without these two pins the solver takes the newest Python, and with it a PyTorch older than 2.11.
name: labkit
channels:
  - conda-forge
dependencies:
  - python=3.13
  - pytorch>=2.11
  - ipykernel
  - ipywidgets>=8.1
  - jupyterlab>=4.4
  - nbconvert>=7
  - pandas>=2.2
  - papermill>=2.6
  - plotly>=6.3
  - psutil
  - pyarrow
  - scipy
  - pip
  - pip:
      - --editable .
