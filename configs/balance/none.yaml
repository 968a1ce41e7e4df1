# No balancing: the defaults of BalanceConfig.
