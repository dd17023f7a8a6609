"""`bench --attention`: attention beside cuDNN and FlashAttention 4."""
