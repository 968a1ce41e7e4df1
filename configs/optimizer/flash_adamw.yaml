# FlashOptim's AdamW, with 8-bit moments, and experts in bf16 with 8 more bits. It needs a GPU and the extra `flashoptim`.
defaults: [adamw, _self_]

name: flash_adamw
