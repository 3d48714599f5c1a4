"""What DeepSeek V4.1 does otherwise than V4: its forward pass, its attention and Engram."""
