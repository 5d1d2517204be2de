#!/usr/bin/env bash
# test-gpu.sh [BUILD [cuda|hip]]: runs every test that needs such a GPU, and fails those that would
# skip. It builds and downloads nothing. The Python tests run on the gemmate that Python finds.
set -uo pipefail

build=${1:-build}
export GEMMATE_REQUIRE_GPU=${2:-cuda}
if [[ $GEMMATE_REQUIRE_GPU != @(cuda|hip) || ! -x $build/bin/gemmate_test_gpu ]]; then
  echo "usage: ${0##*/} [BUILD [cuda|hip]], where BUILD was built with GEMMATE_TESTS=ON" >&2
  exit 2
fi
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT
names=() jobs=()

# With a limit, a program that hangs is named, and does not hide the results of the others.
start() {
  timeout --verbose --kill-after 5 "${GEMMATE_TEST_SECONDS:-900}" "${@:2}" &>"$logs/$1" &
  names+=("$1") jobs+=($!)
}

# Tests of the other programs say in their names that they need a GPU.
for program in "$build"/bin/gemmate_test_*; do
  filter="*/$GEMMATE_REQUIRE_GPU*:*EveryGpu*"
  [[ $GEMMATE_REQUIRE_GPU == cuda ]] && filter+=":Persistent.*"
  [[ $program == *_gpu ]] && filter="*"
  [[ $("$program" --gtest_filter="$filter" --gtest_list_tests) == *$'\n  '* ]] || continue
  start "${program##*/}" "$program" --gtest_filter="$filter" --gtest_brief=1
done
# Its ranks take whatever devices there are.
start mpirun ctest --test-dir "$build" -R routes_under_mpirun --output-on-failure --no-tests=error
if [[ $GEMMATE_REQUIRE_GPU == cuda ]]; then
  start pytest python -m pytest "$(dirname "$0")/../tests/python" -m cuda --numprocesses auto \
    --maxprocesses 6
fi

failed=()
for i in "${!jobs[@]}"; do
  wait "${jobs[i]}" || failed+=("${names[i]}")
  echo "== ${names[i]}"
  cat "$logs/${names[i]}"
done
if ((${#failed[@]} > 0)); then
  echo "Failed: ${failed[*]}"
  exit 1
fi
echo "All $GEMMATE_REQUIRE_GPU tests passed"
