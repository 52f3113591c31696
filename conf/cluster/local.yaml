# Run the Slurm jobs on this machine's CPUs, to test a command before submitting it
defaults: [slurm, _self_]
executor: local
shares: 2
