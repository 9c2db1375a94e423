"""Software pipelining: loads and dots that run while other work goes on."""
