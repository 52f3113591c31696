# MemoTrap: follow the instruction, not the well-known ending
defaults: [_task, _self_]
_target_: cale_bench.tasks.dco.memotrap.MemoTrap
