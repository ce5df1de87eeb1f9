# Envoy exits at once on SIGTERM. This asks it first to send its callers away. Its image has no curl.
exec 3<>/dev/tcp/127.0.0.1/9901
printf 'POST /drain_listeners?graceful HTTP/1.1\r\nHost: admin\r\nContent-Length: 0\r\nConnection: close\r\n\r\n' >&3
cat <&3
