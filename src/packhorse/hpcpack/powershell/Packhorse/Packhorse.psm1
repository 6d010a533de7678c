# The cmdlets are declared by the `packhorse` program, from its property tables, and it does their work.
# What a user types reaches it as JSON on standard input, never on a command line.
# Keep to the syntax and the .NET members that Windows PowerShell 5.1 has.

Set-StrictMode -Version 2.0

function Find-Program {
    # The program that was installed with this module comes first, so its environment need not be active.
    if ($PSScriptRoot -match '^(.*)/lib(64)?/python[^/]+/(site|dist)-packages/packhorse/') {
        $sibling = $Matches[1] + '/bin/packhorse'
        if (Test-Path -LiteralPath $sibling -PathType Leaf) { return $sibling }
    }
    $found = @(Get-Command packhorse -CommandType Application -ErrorAction Ignore)
    if (-not $found) { throw 'The packhorse program is not on the PATH.' }
    $found[0].Path
}

function Invoke-Bridge([hashtable] $Request, [string] $Folder) {
    $start = New-Object System.Diagnostics.ProcessStartInfo $script:Program, 'powershell-bridge'
    $start.UseShellExecute = $false
    $start.RedirectStandardInput = $true
    $start.RedirectStandardOutput = $true
    $start.RedirectStandardError = $true
    $start.WorkingDirectory = $Folder
    $bytes = [System.Text.Encoding]::UTF8.GetBytes((ConvertTo-Json $Request -Depth 4 -Compress))
    $process = [System.Diagnostics.Process]::Start($start)
    try {
        $complaint = $process.StandardError.ReadToEndAsync()
        $process.StandardInput.BaseStream.Write($bytes, 0, $bytes.Length)
        $process.StandardInput.Close()
        while ($true) {
            $line = $process.StandardOutput.ReadLineAsync()
            while (-not $line.Wait(200)) { }  # Ctrl-C cannot interrupt a call that blocks.
            if ($null -eq $line.Result) { break }
            [System.Management.Automation.PSSerializer]::Deserialize($line.Result)
        }
        $process.WaitForExit()
        if ($process.ExitCode) { throw "$script:Program exited with $($process.ExitCode). $($complaint.Result)" }
    }
    finally {
        if (-not $process.HasExited) { $process.Kill() }
        $process.Dispose()
    }
}

function ConvertTo-Text($Value) {
    if ($Value -is [datetime]) { $Value.ToUniversalTime().ToString('o') }
    elseif ($Value -is [pscredential]) { $Value.UserName; $Value.GetNetworkCredential().Password }
    else { foreach ($item in $Value) { "$item" } }
}

function Invoke-Cmdlet {
    param($Cmdlet, [string] $CmdletName, $Bound, [string[]] $Declared, [string[]] $Files, $Objects, [bool] $Changes)
    if ($Cmdlet.MyInvocation.ExpectingInput -and -not $Objects.Count) { return }
    $parameters = @{}
    foreach ($name in $Declared) {
        if (-not $Bound.ContainsKey($name)) { continue }
        $value = $Bound[$name]
        if ($Files -contains $name) { $value = $Cmdlet.GetUnresolvedProviderPathFromPSPath($value) }
        $parameters[$name] = [string[]] @(ConvertTo-Text $value)
    }
    $targets = @(foreach ($object in $Objects) { @{ id = "$($object.Id)"; scheduler = "$($object.Scheduler)" } })
    if ($Changes) {
        $subject = @($targets | ForEach-Object { $_.id })
        if (-not $subject) { $subject = @('Id', 'JobId', 'Name' | ForEach-Object { $parameters[$_] }) -ne $null }
        if (-not $subject) { $subject = 'the cluster' }
        if (-not $Cmdlet.ShouldProcess($subject -join ', ')) { return }
    }
    $request = @{ cmdlet = $CmdletName; parameters = $parameters; targets = $targets }
    Invoke-Bridge $request $Cmdlet.SessionState.Path.CurrentFileSystemLocation.ProviderPath | ForEach-Object {
        if ($_.Kind -eq 'Note') { $Cmdlet.WriteWarning($_.Value.Text) }
        elseif ($_.Kind -eq 'Error') {
            $cause = [System.InvalidOperationException]::new($_.Value.Text)
            $record = [System.Management.Automation.ErrorRecord]::new($cause, $_.Value.Id, $_.Value.Category, $null)
            $Cmdlet.WriteError($record)
        }
        else {
            $_.Value.PSObject.TypeNames.Insert(0, 'Packhorse.' + $_.Kind)
            $_.Value
        }
    }
}

$script:Program = Find-Program
. ([scriptblock]::Create((Invoke-Bridge @{ cmdlet = '' } $PSScriptRoot).Value.Text))
