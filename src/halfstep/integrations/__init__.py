"""Put halfstep into other people's trainers. Each module needs its trainer installed."""
