# The preset aux_loss, until one of these keys is set or interpolated. The others then have the values below, so the
# keys that you give are the whole balancing. moedist/train/settings/auto.py has the exceptions, such as model=hf.
aux_loss: ${auto:0.0}
sequence_aux_loss: ${auto:0.0}
global_aux_loss: ${auto:0.0}
z_loss: ${auto:0.0}
bias_update_rate: ${auto:0.0}
capacity_factor: ${auto:null}
