data "aws_partition" "current" {}
data "aws_region" "current" {}
data "aws_caller_identity" "current" {}

locals {
  partition = data.aws_partition.current.partition
  account   = data.aws_caller_identity.current.account_id
  arn = {
    for service in ["batch", "dynamodb", "events", "logs", "states"] :
    service => "arn:${local.partition}:${service}:${data.aws_region.current.region}:${local.account}"
  }

  bucket          = "arn:${local.partition}:s3:::${var.bucket}"
  jobs            = "${local.arn.batch}:job/*"
  job_definitions = "${local.arn.batch}:job-definition/metaflow_*"
  job_logs        = "${local.arn.logs}:log-group:/aws/batch/job:log-stream:metaflow_*" # named after the definition
  tables          = [for settings in var.step_functions[*] : "${local.arn.dynamodb}:table/${settings.table}"]
  flow_names      = [for settings in var.step_functions[*] : "${settings.state_machine_prefix}*"]
  state_machines  = formatlist("${local.arn.states}:stateMachine:%s", local.flow_names)
  executions      = formatlist("${local.arn.states}:execution:%s", local.flow_names)

  # One grant for each purpose. "*" stands only where the calls are read-only and most accept nothing narrower.
  grants = {
    ListDatastore = { actions = ["s3:ListBucket"], on = [local.bucket] }
    UseDatastore = {
      actions = ["s3:GetObject", "s3:PutObject", "s3:AbortMultipartUpload"]
      on      = ["${local.bucket}/*"]
    }
    CleanDatastore = { actions = ["s3:DeleteObject"], on = ["${local.bucket}/*"] }
    # A gang's checkpoints and the snapshots of its folders, under any datastore root and flow.
    PruneSnapshots = {
      actions = ["s3:DeleteObject"]
      on      = formatlist("${local.bucket}/*/multinode/%s/*", ["checkpoints", "folders"])
    }
    FindUploads     = { actions = ["s3:ListBucketMultipartUploads"], on = [local.bucket] }
    UseDatastoreKey = { actions = ["kms:Decrypt", "kms:GenerateDataKey"], on = var.kms_key_arn[*] }

    RecordForeach = { actions = ["dynamodb:GetItem", "dynamodb:PutItem", "dynamodb:UpdateItem"], on = local.tables }
    RecordNodes   = { actions = ["dynamodb:UpdateItem"], on = local.tables }
    ReadForeach   = { actions = ["dynamodb:GetItem"], on = local.tables }

    # Batch checks a submission, and its tags, against the queue, the definition and the job to be.
    SubmitJobs = {
      actions = ["batch:SubmitJob", "batch:TagResource"]
      on      = concat(var.queue_arns, [local.job_definitions, local.jobs])
    }
    WatchJobs   = { actions = ["batch:DescribeJobs"], on = ["*"] }
    FindJobs    = { actions = ["batch:ListJobs"], on = ["*"] }
    StopJobs    = { actions = ["batch:TerminateJob"], on = [local.jobs] }
    ReadJobLogs = { actions = ["logs:GetLogEvents"], on = [local.job_logs] }
    DefineJobs  = { actions = ["batch:RegisterJobDefinition"], on = [local.job_definitions] }
    ReadBlocks  = { actions = ["ec2:DescribeCapacityReservations"], on = ["*"] }
    DescribeBatch = {
      actions = ["batch:DescribeJobDefinitions", "batch:DescribeJobQueues", "batch:DescribeComputeEnvironments"]
      on      = ["*"]
    }

    # Step Functions hears of a job's end through a rule that it makes for itself.
    HearOfJobs = {
      actions = ["events:PutRule", "events:PutTargets", "events:DescribeRule"]
      on      = ["${local.arn.events}:rule/StepFunctionsGetEventsForBatchJobsRule"]
    }
    StartFlows = { actions = ["states:StartExecution"], on = local.state_machines }
    FindFlows  = { actions = ["states:ListStateMachines"], on = [for _ in local.state_machines : "*"] }
    DeployFlows = {
      actions = [
        "states:CreateStateMachine", "states:UpdateStateMachine", "states:DescribeStateMachine",
        "states:DeleteStateMachine", "states:ListExecutions",
      ]
      on = local.state_machines
    }
    ControlRuns = {
      actions = ["states:DescribeExecution", "states:GetExecutionHistory", "states:StopExecution"]
      on      = local.executions
    }
    # A distributed map runs each item as an execution of its own, and passes the results on through S3.
    FollowMapItems = { actions = ["states:DescribeExecution", "states:StopExecution"], on = local.executions }
    KeepMapResults = {
      actions = ["s3:GetObject", "s3:PutObject", "s3:ListMultipartUploadParts", "s3:AbortMultipartUpload"]
      # Metaflow's default place, under any datastore root.
      on = ["${local.bucket}/*sfn_distributed_map_output/*"]
    }
    ScheduleFlows = {
      actions = ["events:PutRule", "events:PutTargets", "events:DisableRule", "events:RemoveTargets", "events:DeleteRule"]
      on      = formatlist("${local.arn.events}:rule/%s", local.flow_names)
    }

    PassRoles  = { actions = ["iam:PassRole"], on = values(local.role_arns) }
    CheckRoles = { actions = ["iam:SimulatePrincipalPolicy"], on = values(local.role_arns) }
    CheckAccount = {
      actions = [
        "ec2:DescribeInstanceTypes", "ec2:DescribeInstanceTypeOfferings", "ec2:DescribeLaunchTemplateVersions",
        "ec2:DescribePlacementGroups", "ec2:DescribeRouteTables", "ec2:DescribeSecurityGroups",
        "ec2:DescribeSubnets", "ec2:DescribeVpcEndpoints", "servicequotas:GetServiceQuota",
        "pricing:GetProducts",
      ]
      on = ["*"]
    }
  }

  datastore = ["ListDatastore", "UseDatastore", "UseDatastoreKey"]
  run_jobs  = ["SubmitJobs", "WatchJobs", "StopJobs"]
  run_maps  = ["StartFlows", "FollowMapItems", "KeepMapResults", "UseDatastoreKey"]

  grants_by_holder = {
    # A gang's main node watches its launcher's job, so as not to outlive it.
    task           = concat(local.datastore, ["PruneSnapshots", "FindUploads", "RecordForeach", "WatchJobs"])
    launcher       = concat(local.datastore, local.run_jobs, ["RecordNodes", "FindJobs", "ReadJobLogs", "ReadBlocks"])
    step_functions = concat(local.run_jobs, local.run_maps, ["ReadForeach", "HearOfJobs"])
    events         = ["StartFlows"]
    user = concat(
      local.datastore,
      local.run_jobs,
      ["CleanDatastore", "FindUploads", "FindJobs", "ReadJobLogs", "DefineJobs", "DescribeBatch", "PassRoles", "CheckRoles", "CheckAccount", "ReadBlocks"],
      ["StartFlows", "FindFlows", "DeployFlows", "ControlRuns", "ScheduleFlows"],
    )
  }

  policies = {
    for holder in setunion(local.roles, ["user"]) : holder => jsonencode({
      Version = "2012-10-17"
      Statement = [
        for name in local.grants_by_holder[holder] :
        { Sid = name, Effect = "Allow", Action = local.grants[name].actions, Resource = local.grants[name].on }
        if length(local.grants[name].on) > 0
      ]
    })
  }
}
