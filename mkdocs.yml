# Material's successor, Zensical 0.1, runs no hooks, so it leaves links to the repository's files dead.
site_name: towpath
strict: true
use_directory_urls: false # so that site/index.html opens with no server
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
  - toc: { permalink: true, toc_depth: 4 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_attribute_values: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - tutorial.md
  - glossary.md
  - Guides:
      - guides/jobs.md
      - guides/handlers.md
      - guides/tasks.md
      - guides/transactions.md
      - guides/lanes.md
      - guides/waiting.md
      - guides/long-work.md
      - guides/quotas.md
      - guides/tenants.md
      - guides/following.md
      - guides/repairing.md
      - guides/scheduling.md
      - guides/testing.md
      - guides/django.md
      - guides/coming-from.md
  - Guides for production:
      - guides/database.md
      - guides/hosted.md
      - guides/deployment.md
      - guides/scaling.md
      - guides/leaving-celery.md
      - guides/dashboard.md
      - guides/observability.md
      - guides/stuck.md
      - guides/on-call.md
      - guides/personal-data.md
  - Explanation:
      - explanation/designing.md
      - explanation/guarantees.md
      - explanation/soak.md
      - performance.md
      - explanation/architecture.md
      - explanation/tables.md
  - Reference:
      - reference/api.md
      - reference/signatures.md
      - reference/options.md
      - reference/jobs.md
      - reference/workers.md
      - reference/waiting.md
      - reference/limits.md
      - reference/repair.md
      - reference/database.md
      - reference/testing.md
      - reference/django.md
      - reference/metrics.md
      - reference/dashboard.md
      - reference/cli.md
      - reference/sql.md
