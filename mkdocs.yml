# `mkdocs serve` shows the manual, and `mkdocs build --strict` writes it to site/.
# Paths here start at the repository's root, which docs/hooks.py arranges.
site_name: jaxgpuops
site_description: Faster, leaner and deterministic JAX ops for NVIDIA GPUs
hooks: [docs/hooks.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, examples, notebooks]
use_directory_urls: false  # so that links work without a server; search needs one

nav:
  - Home: README.md
  - Get started:
      - Quick start: notebooks/1_quick_start.ipynb
      - Which ops for my model?: docs/choosing.md
      - Use it in Flax, Equinox or Keras: docs/frameworks.md
      - Replace another library's calls: docs/migration.md
  - Build a model:
      - Language-model heads: docs/heads.md
      - Norms: docs/norms.md
      - Embedding tables: docs/tables.md
      - Graphs: docs/graphs.md
      - Scans and Mamba: docs/scans.md
      - Top-k, neighbours and sampling: docs/selection.md
      - CTC and transducers: docs/sequence-losses.md
      - Several devices: docs/sharding.md
  - Learn by example:
      - Examples that train: examples
      - Notebooks:
          - All notebooks: notebooks
          - notebooks/2_pooling.ipynb
          - notebooks/3_activations.ipynb
          - notebooks/4_losses.ipynb
          - notebooks/5_segments.ipynb
          - notebooks/6_primitives.ipynb
          - notebooks/7_your_own_op.ipynb
          - notebooks/8_scans.ipynb
          - notebooks/9_selection.ipynb
          - notebooks/10_sequence_losses.ipynb
          - notebooks/11_tables.ipynb
          - notebooks/12_norms.ipynb
          - notebooks/13_heads.ipynb
  - Judge the speed:
      - Results: docs/results.md
      - Baselines, and what does not pay: docs/performance.md
      - Tune your own step: docs/tuning.md
      - Measure on your GPU: docs/measuring.md
      - What has run on which GPU: docs/hardware.md
      - Every row of the benchmark: docs/rows.md
  - Look it up:
      - API reference: docs/api.md
      - Numerics and edge cases: docs/numerics.md
      - Changelog: CHANGELOG.md
  - Extend it:
      - Write your own op: docs/extending.md
      - Architecture: docs/architecture.md
      - Contributing: CONTRIBUTING.md

# The page "examples" lists them all.
not_in_nav: /examples/*.py

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the default fonts come from a web service
  features:
    - content.code.copy
    - navigation.footer
    - navigation.tabs
    - search.highlight
    - toc.follow

plugins:
  - search:
      separator: '[\s\-,.()\[\]=]+'  # so that "top_k" finds `jgo.top_k(x, k)`

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that GitHub makes.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
