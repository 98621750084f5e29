"""The peer. These run in any Python that has llama-cpp-python, and import nothing of Headrace."""
