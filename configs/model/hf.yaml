# A mixture of experts of transformers. It needs the extra `hf`.
name: null # a name on the Hugging Face Hub, or a folder
