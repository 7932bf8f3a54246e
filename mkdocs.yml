site_name: vecprep
theme: readthedocs
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - wrappers.md
  - simulators.md
  - trainers.md
  - statistics.md
  - rewards.md
  - augmentation.md
  - schedules.md
  - rllib.md
  - rollouts.md
  - replay.md
  - demos.md
  - gpu.md
  - saving.md
  - deployment.md
  - migrating.md
  - troubleshooting.md
  - performance.md
  - conformance.md
  - learning.md
  - architecture.md
  - api.md
  - docstrings.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
