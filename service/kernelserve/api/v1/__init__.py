"""The routes of our own protocol that compute."""
