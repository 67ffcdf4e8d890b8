# Compares the base and the head of a pull request, in the job summary. With `portable: true` it
# verifies the head's committed results. Otherwise it trains both, as processors differ.
name: compare
on: pull_request
permissions:
  contents: read
jobs:
  compare:
    runs-on: ubuntu-latest
    env:
      HEAD: ${{ github.sha }}  # the merge commit
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - name: Reproduce base and head
        # Data added with `steadfit add` is pulled from your remote: give this step its credentials.
        run: |
          prepare() {
            git checkout --quiet --force --detach "$1"
            make venv
            # By the data's name, since DVC misreads a pointer's name that holds a colon.
            git ls-files -z '*.dvc' | sed -z 's/\.dvc$//' | xargs -0 --no-run-if-empty dvc pull --force
          }
          reproduce() {
            prepare "$2"
            dvc repro --force
            git add dvc.lock metrics plots
            git -c user.name=ci -c user.email=ci@localhost commit --quiet --allow-empty -m "$1"
            git tag --force "$1"
          }
          is_portable() { git grep --quiet '"portable": true' "$1" -- metrics/outcomes.json; }
          # The event's base.sha can lag behind the commit that the pull request was merged onto.
          BASE=$(git rev-parse "$HEAD^1")
          export PATH="$PWD/.venv/bin:$PATH"
          if is_portable "$BASE" && is_portable "$HEAD"; then
            prepare "$HEAD"
            steadfit verify
            git tag --force pr-base "$BASE"
            git tag --force pr-head "$HEAD"
          else
            reproduce pr-base "$BASE"
            reproduce pr-head "$HEAD"
          fi
      - name: Summarize
        run: |
          export PATH="$PWD/.venv/bin:$PATH"
          {
            echo "## Is the change real?"
            steadfit compare pr-base pr-head --markdown
            printf '\n## Metrics\n'
            dvc metrics diff pr-base pr-head --md
          } >> "$GITHUB_STEP_SUMMARY"
