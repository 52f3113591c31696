# DCO: attenuate the component of outlier attention heads' outputs that is orthogonal to the block's input
_target_: cale_bench.methods.dco.DCO
beta: null          # null, here and in the next three: the authors' value for the task, scaled to the model's depth
tau: null
start: null
end: null           # exclusive
constant: null      # a number replaces every head's gate, as a control
form: gram          # or literal: the same result, through a tokens x heads x width tensor
std: sample         # as in the authors' code; or population, as in the paper
anchor: gain        # as in the authors' code, with the input norm's learned gain; or plain
precision: float32  # or native: the gate in the model's dtype, as in the authors' code
