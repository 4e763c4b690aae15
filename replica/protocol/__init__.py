"""What the client, the coordinator and the workers say to each other, and how it is encoded."""
