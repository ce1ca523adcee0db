#!/usr/bin/env bash
# Runs what only a GPU can show, and leaves a log for each stage in FOLDER. A stage that fails does not stop the rest.
#
#     tools/gpu_checks.sh FOLDER [STAGE...]
#
# Pantile must be importable by $PYTHON (python3), with pytest and pytest-xdist. Timings want an idle card.
set -uo pipefail

STAGES=(verify tests fuzz samples huge sanitize lowerings geglu tutorial errors bench models families sweep)
PYTHON=${PYTHON:-python3}
SECONDS_TO_BENCH=${SECONDS_TO_BENCH:-3600} # a stage that this cuts short goes on when it is run again

pantile() { "$PYTHON" -m pantile "$@"; }
pytest() { "$PYTHON" -m pytest -q "$@"; }
bench() { pantile bench "$@" -o "$folder/results.json" --resume --time-limit "$SECONDS_TO_BENCH"; }

stage_verify() { pantile verify; }
stage_fuzz() { "$PYTHON" -m pantile.testing.fuzzing --programs 500 --gpu; }
stage_samples() { pytest -n 8 -m gpu tests/ops/test_opinfo.py; }
stage_huge() { pytest -m gpu tests/ops/test_huge_tensors.py; }
stage_sanitize() { "$PYTHON" tools/sanitize.py; }
stage_errors() { "$PYTHON" tools/measure_errors.py && cp docs/results.json "$folder/with-errors.json"; }
stage_bench() { bench --speed --host --first-call; }
stage_sweep() { pantile bench --sweep -o "$folder/sweep.json" --resume --time-limit "$SECONDS_TO_BENCH"; }
stage_models() { bench --decoding --layers 8 && bench --training --jax; }
stage_families() { "$PYTHON" tools/bench_models.py -o "$folder/families.json"; }

stage_tests() {
    local status=0 timed=(tests/testing/test_timing.py tests/tools/profile tests/tools/tune) # these need an idle card
    pytest -n 8 -m "gpu and not slow" --deselect tests/ops/test_ops_verify.py --ignore tests/tutorial \
        "${timed[@]/#/--ignore=}" || status=1
    pytest -m "gpu and not slow" "${timed[@]}" || status=1
    return $status
}

stage_lowerings() {
    local status=0
    for target in sm_80 sm_86 sm_89 sm_100 sm_103 sm_120; do
        PANTILE_TARGET=$target pantile verify --quick || status=1
    done
    return $status
}

stage_geglu() {
    local -x PANTILE_TUNING_FILE=$folder/tuned.json
    local call=(examples/geglu.py:geglu 8192x4096 14336x4096 14336x4096 --force)
    "$PYTHON" examples/geglu.py &&
        pantile profile "${call[@]}" --peer formula -o "$folder/geglu.html" --timeline "$folder/geglu-timeline.json" &&
        pantile profile "${call[@]}" --with ncu -o "$folder/geglu.ncu-rep"
}

stage_tutorial() {
    local status=0
    for lesson in examples/tutorial/{0[1-8],10}_*.py; do
        "$PYTHON" "$lesson" --json "$folder/tutorial.json" || status=1
    done
    "$PYTHON" -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 4 \
        examples/tutorial/09_all_reduce.py --json "$folder/tutorial.json" || status=1
    return $status
}

usage() {
    echo "usage: $0 FOLDER [STAGE...], where a stage is one of: ${STAGES[*]}" >&2
    exit 2
}

(($#)) || usage
folder=$(realpath -m "$1")
shift
(($#)) || set -- "${STAGES[@]}"
for stage; do [[ " ${STAGES[*]} " == *" $stage "* ]] || usage; done
cd "$(dirname "$0")/.." || exit
if ! "$PYTHON" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    echo "error: PyTorch finds no GPU, so every check would be skipped" >&2
    exit 1
fi
mkdir -p "$folder" || exit
failed=0
for stage; do
    SECONDS=0
    "stage_$stage" >>"$folder/$stage.log" 2>&1
    status=$?
    ((status)) && failed=1
    echo "$stage: exit status $status after $SECONDS s"
done
exit $failed
