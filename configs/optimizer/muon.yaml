# Muon for the matrices of the experts and of attention, and AdamW for the rest, at one rate and one decay.
defaults: [adamw, _self_]

name: muon
