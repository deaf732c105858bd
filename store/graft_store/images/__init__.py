"""The images of requests: where they may come from, fetching them, and checking them."""
