# Submit the work as Slurm array jobs, and wait for them
_target_: cale_bench.core.settings.ClusterSettings
executor: slurm
shares: 4         # number of shards (jobs) for the rows of one model and dataset
parallel: 64      # maximum number of concurrent jobs
minutes: 240      # time limit of each job; a job that times out is requeued and resumes
requeues: 10      # maximum number of times that a job is requeued
partition: null   # null, here and below: the cluster's default
account: null
qos: null
constraint: null
gpu: null         # GPU type, as in --gres=gpu:TYPE:N
cpus: null        # for each job; null: 4 for each GPU, or 1 for each CPU worker
mem_gb: null      # for each job; null: 32 for each GPU, or the cluster's default
setup: null       # a shell command that each job runs first, such as: module load cuda
sbatch: {}        # other sbatch options, such as cluster.sbatch.exclude=node7
