#!/bin/sh
# As writer.sh, in a pod. Like any controller, the proxy reads its CA once, and its token again and again.
/writer/kubectl proxy &
number=0
while :; do
    number=$((number + 1))
    timeout 2 wget -qO /dev/null --header 'Content-Type: application/json' \
        --post-data "{\"metadata\":{\"name\":\"pod-write-$number\"}}" http://127.0.0.1:8001/api/v1/namespaces/default/configmaps &&
        echo "$number $(cut -d ' ' -f 1 /proc/uptime)" >>/writer/acknowledged
    sleep 0.2
done
