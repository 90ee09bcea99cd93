# Build with `make docs`, which first gathers the pages in build/manual.
site_name: pyrobound
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false  # so that the site also works when opened from disk
exclude_docs: |
  __pycache__/
  _doctests.py

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocs-jupyter:
      include: ["*.py"]
      execute: !ENV [RUN_TUTORIALS, false]
      allow_errors: false
      cache: false
      include_source: true
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/_doctests.py]
            filters: ["!^_", "!^(restrict|slopes|shown_settings)$"]  # those are for the engines
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}  # fci lists its **options
            heading_level: 3
            members_order: source
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            show_signature_annotations: true

nav:
  - Home: README.md
  - Contents: docs/index.md
  - Tutorials:
      - First bounds: tutorials/first_bounds.py
      - Smoking and weight: tutorials/smoking_and_weight.py
      - Whom to treat: tutorials/whom_to_treat.py
      - Pension plans: tutorials/pension_plans.py
      - A continuous treatment: tutorials/continuous_treatment.py
      - A Bayesian workflow: tutorials/bayesian_workflow.py
      - Instruments: tutorials/instruments.py
      - Fairness: tutorials/fairness.py
      - No graph: tutorials/no_graph.py
      - Simpson's paradox: tutorials/simpsons_paradox.py
  - Stating the problem:
      - docs/designs.md
      - docs/guide.md
      - docs/models.md
      - docs/data.md
      - docs/questions.md
      - docs/subgroups.md
      - docs/assumptions.md
      - docs/marginal-sensitivity.md
      - docs/sensitivity.md
      - docs/trends.md
      - docs/survival.md
      - docs/cli.md
      - docs/coming-from.md
  - Using the result:
      - docs/results.md
      - docs/diagnostics.md
      - docs/fitting.md
      - docs/uncertainty.md
      - docs/certificates.md
      - docs/limits.md
      - docs/scale.md
  - Toolbox:
      - docs/graphs.md
      - Checks: docs/checks.md
      - docs/discovery.md
      - docs/estimators.md
  - The method:
      - docs/miniature.md
      - docs/architecture.md
      - The neural engine: docs/neural.md
      - The paper's procedure: docs/paper.md
      - docs/reproduction.md
      - docs/benchmarks.md
  - docs/api.md
  - CHANGELOG.md
