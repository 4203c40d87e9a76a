"""Text at the edge: OpenAI's routes and reranking, over the same engine as the tensor routes."""
