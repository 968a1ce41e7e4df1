# A model of your own, which gets these fields as its layers' MoEConfig.
_target_: null # the dotted path of its class, such as my.Model
hidden_size: 128
intermediate_size: 64
num_experts: 24
top_k: 2
