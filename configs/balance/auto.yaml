# The preset aux_loss, for as long as all of these are `auto`. Once one is set, the others are off, so the keys that
# you give are the whole balancing. moedist/train/auto_balance.py has the exceptions, such as model=hf.
aux_loss: auto
sequence_aux_loss: auto
global_aux_loss: auto
z_loss: auto
bias_update_rate: auto
capacity_factor: auto
