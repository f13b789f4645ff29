data "aws_region" "current" {}

resource "aws_ecs_cluster" "this" {
  name = var.name
  tags = var.tags
}

resource "aws_cloudwatch_log_group" "this" {
  name              = "/ecs/${var.name}"
  retention_in_days = var.log_retention_days
  tags              = var.tags
}

resource "aws_ecs_task_definition" "this" {
  family                   = var.name
  requires_compatibilities = ["FARGATE"]
  network_mode             = "awsvpc"
  cpu                      = 512
  memory                   = 1024
  execution_role_arn       = aws_iam_role.this["execution"].arn
  task_role_arn            = aws_iam_role.this["task"].arn
  tags                     = var.tags

  container_definitions = jsonencode([{
    name      = "service"
    image     = var.image
    essential = true
    # The image's own command leaves the migration of the schema to a second, open port.
    command = [
      "sh", "-c",
      "/opt/latest/bin/python3 /root/run_goose.py && exec /opt/latest/bin/python3 -m services.metadata_service.server",
    ]
    portMappings    = [{ containerPort = local.port, hostPort = local.port, protocol = "tcp" }]
    linuxParameters = { initProcessEnabled = true }
    secrets         = [{ name = "MF_METADATA_DB_PSWD", valueFrom = aws_ssm_parameter.password.arn }]
    environment = [
      for name, value in {
        HOST     = aws_db_instance.this.address
        PORT     = aws_db_instance.this.port
        NAME     = aws_db_instance.this.db_name
        USER     = aws_db_instance.this.username
        SSL_MODE = "require"
      } : { name = "MF_METADATA_DB_${name}", value = tostring(value) }
    ]
    logConfiguration = {
      logDriver = "awslogs"
      options = {
        awslogs-group         = aws_cloudwatch_log_group.this.name
        awslogs-region        = data.aws_region.current.region
        awslogs-stream-prefix = "service"
      }
    }
  }])
}

resource "aws_ecs_service" "this" {
  name            = "service"
  cluster         = aws_ecs_cluster.this.arn
  task_definition = aws_ecs_task_definition.this.arn
  launch_type     = "FARGATE"
  desired_count   = 1
  tags            = var.tags

  # For tunnels through Session Manager, so that no bastion is needed.
  enable_execute_command = true
  # A service that cannot start fails the apply, and not the first flow.
  wait_for_steady_state             = true
  health_check_grace_period_seconds = 300

  network_configuration {
    subnets         = var.subnet_ids
    security_groups = [aws_security_group.service.id]
  }

  load_balancer {
    target_group_arn = aws_lb_target_group.this.arn
    container_name   = "service"
    container_port   = local.port
  }

  # ECS refuses a target group that no listener uses yet.
  depends_on = [aws_lb_listener.this, aws_iam_role_policy.this]
}
