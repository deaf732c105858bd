"""One server on several machines. Node 0 decides everything, and the others lend it their shards."""
