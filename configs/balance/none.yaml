aux_loss: 0.0
sequence_aux_loss: 0.0
global_aux_loss: 0.0
z_loss: 0.0
bias_update_rate: 0.0
capacity_factor: null
