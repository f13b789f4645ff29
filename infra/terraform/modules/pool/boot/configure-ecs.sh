#!/bin/bash
# ECS would kill a container 30 s after SIGTERM. This is the ranks' SAVE_GRACE, and a minute for the node's log.
echo ECS_CONTAINER_STOP_TIMEOUT=6m | tee -a /etc/ecs/ecs.config
