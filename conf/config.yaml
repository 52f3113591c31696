defaults:
  - _self_
  - model: null
  - dataset: null
  - method: none
  - decoder: greedy
  - table: null
  - figure: null
  - cluster: null

out: results/runs   # directory of the stored runs
data_dir: ${oc.env:CALE_BENCH_DATA,null}  # directory of local datasets; null: download from upstream
limit: null         # number of test rows; null: the number in the dataset's protocol
validation: null    # number of rows to fit on; null: 500, or limit if that is smaller
seed: 0
split: test
against: none+greedy  # the reference cell for differences
fit:
  dataset: null     # another dataset to fit on; null: the dataset's default
  metric: null      # the metric that a search optimises; null: the dataset's main metric
device: auto
workers: 1          # number of data-parallel processes, one for each GPU; all: as many as fit on the GPUs
batch_tokens: null  # maximum tokens in one forward pass of a block; null: 1,024 on a CPU and up to 8,192 on a GPU, by free memory
kv_gb: null         # KV cache size in GB; null: 0.75 on a CPU (more for long outputs) and 60% of the free memory on a GPU
dry_run: false      # list the remaining work without running it

results: results    # output directory of tables and figures
label: null         # suffix of their file names; null: derived from the command's settings
published: false    # show the papers' values in a table
format: md          # output format of `report` and `score`
