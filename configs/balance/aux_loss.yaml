aux_loss: 0.03
