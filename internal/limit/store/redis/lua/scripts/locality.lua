-- This script tests whether a server of a Cluster can take wide calls; see primaries.go. The first of
-- ARGV is a key of another server, and the others are this server's own. It returns 1 if the server
-- refuses only the first.
for i = 2, #ARGV do
  redis.call('HLEN', ARGV[i])
end
return type(redis.pcall('HLEN', ARGV[1])) == 'table' and 1 or 0
