# Greedy decoding: select the most likely token
_target_: cale_bench.decoders.base.Decoder
